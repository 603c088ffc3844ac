"""Numbers in; TensorBoard, figures, a summary and a report page out."""
