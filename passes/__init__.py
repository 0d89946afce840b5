"""Every IR-to-IR step, one to a file, grouped by stage."""
