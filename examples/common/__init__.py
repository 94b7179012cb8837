"""What the example scripts share: pretrained models, built-in text, and reading your files."""
