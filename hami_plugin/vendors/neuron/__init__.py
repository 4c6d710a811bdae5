"""AWS Inferentia and Trainium devices, through `neuron-ls` and sysfs."""
