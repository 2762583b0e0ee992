"""What a data set stores beside its manifests, indexes and tars."""
