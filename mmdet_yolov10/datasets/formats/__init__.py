"""One reader for each label format. Each returns an AnnotationTable."""
