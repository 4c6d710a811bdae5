"""AMD GPUs: Instinct and Radeon cards, their compute partitions, and APUs."""
