"""Reading problems: sources, columns, selection and splits."""
