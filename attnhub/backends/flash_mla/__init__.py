"""FlashMLA: absorbed MLA on Hopper, over pages and over chosen keys."""
