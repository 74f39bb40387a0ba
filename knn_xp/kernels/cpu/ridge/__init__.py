"""Linear fits from their normal equations. Each lane of a vector is one member of the batch."""
