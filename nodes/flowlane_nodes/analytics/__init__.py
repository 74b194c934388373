"""From detections to answers: following, counting and filtering them."""
