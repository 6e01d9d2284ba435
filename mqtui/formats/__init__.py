"""What is known about each number format, ours and other tools', and the schemes made from them."""
