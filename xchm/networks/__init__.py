"""The architectures, each as one plain PyTorch module, and what they read."""
