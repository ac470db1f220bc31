"""AMD GPUs, through KFD, the compute driver in Linux."""
