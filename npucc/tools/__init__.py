"""Tools that look inside a program: its kernels, its accuracy and its speed."""
