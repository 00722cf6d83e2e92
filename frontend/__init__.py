"""From Rust source to checked IR."""
