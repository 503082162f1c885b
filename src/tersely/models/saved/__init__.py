"""Models on disk: finding them, reading their tensors, and writing a trained one like its original."""
