"""From a saved model to detections in images and videos."""
