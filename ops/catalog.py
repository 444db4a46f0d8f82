"""Every op that has a command."""

from ggbench.ops import binary, copying, embedding, expression, pooling, unary
from ggbench.ops.dtypes import DType

RECIPES = {
    recipe.name: recipe
    for module in (binary, unary, copying, pooling, embedding)
    for recipe in module.RECIPES
}

# What the conformance run covers: each name's trials, and the dtypes that they take.
TRIALS = {name: (recipe.trials, recipe.dtypes) for name, recipe in RECIPES.items()}
TRIALS["expr"] = expression.trials, tuple(DType)
