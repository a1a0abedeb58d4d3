"""Writing items from the outbox to their destination, and exporting them. See docs/items.md."""
