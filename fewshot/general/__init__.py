"""Training a general model: one that `adapt` can start from on any kind of image."""
