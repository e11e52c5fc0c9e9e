"""What every task shares in reading a data folder: its files, its splits, its pairs and its classes."""
