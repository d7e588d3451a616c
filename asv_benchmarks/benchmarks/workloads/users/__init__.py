"""Models as their users write them. Make the library fast on these spellings; never the reverse."""

from . import cholera, fifteen, seir

COMPARISONS = [*cholera.COMPARISONS, *seir.COMPARISONS, *fifteen.COMPARISONS]
