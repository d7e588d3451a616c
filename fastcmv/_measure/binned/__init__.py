"""What Convolution and ConditionalMean are made of: a grid for the bulk, and care for the rest."""
