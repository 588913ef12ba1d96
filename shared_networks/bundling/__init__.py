"""From a recipe to a bundle folder, and from there to an archive."""
