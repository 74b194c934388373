"""From a name, a path or a card to a model whose input and output are understood."""
