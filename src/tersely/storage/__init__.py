"""What Tersely keeps on disk: the run folder, versioned records, and their migrations."""
