"""Every op that has a command."""

from ggbench.ops import elementwise

RECIPES = {recipe.name: recipe for module in (elementwise,) for recipe in module.RECIPES}
