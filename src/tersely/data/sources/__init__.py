"""Where rows come from: files and folders, the hub, memory, and the demo's generator."""
