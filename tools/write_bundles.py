"""Regenerate `bundles/` from the recipes: `python -m tools.write_bundles`."""

from shared_networks.bundling.locate import SHIPPED
from shared_networks.bundling.write import write_bundle
from tools.recipes.shipped import RECIPES

if __name__ == "__main__":
    for name, recipe in RECIPES.items():
        write_bundle(recipe, SHIPPED / name)
