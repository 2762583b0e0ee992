"""Label tables: read (table), match to files (matching), type (values), screen, and attach (labelling)."""
