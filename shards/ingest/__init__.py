"""Jobs that write a data set: identity, splits, repacking, relabeling and removal."""
