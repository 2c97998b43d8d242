"""The public function `train`, the one training loop, and the run folder that it keeps."""
