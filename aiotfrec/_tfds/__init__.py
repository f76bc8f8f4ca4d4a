"""TensorFlow Datasets: finding a prepared folder, reading its metadata, and decoding its nested features."""
