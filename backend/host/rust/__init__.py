"""The Rust printer of host programs. The `.rs` files are modules of every crate that it writes."""
