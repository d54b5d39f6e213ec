"""Hardware-specific implementations of attention and RoPE, and the selection among them."""
