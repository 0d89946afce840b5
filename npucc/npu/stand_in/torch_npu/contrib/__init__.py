"""What torch_npu offers beyond the device and its ops."""
