"""Compares feeds' recipes, and finds the recipe under which a feed goes on from a saved position.

A feed's caller decides most of its recipe. The rest is inherited from the position that the feed
resumes: the epochs that keep the first release's order, a blend's reweights and, for a shard,
the batch size.
"""

from collections.abc import Iterator, Mapping
from itertools import chain

from msgspec import msgpack
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from tqasync._formatting import abbreviate
from tqasync._wire import FeedParams, LegacyOrder, Recipe, SourceFingerprint, Watermark

_MOST_BATCH_SIZE = 8192  # that is tried against the hash in a state of the first release
_SHOWN_CHARACTERS = 80


def hash_of(identity: object) -> int:
    """A number for `Watermark.recipe`. Saved states hold it, so it is part of their format."""
    return xxh3_64_intdigest(msgpack.encode(identity)) % (2**53 - 1) + 1


def hash_order(order: Mapping[str, int | bool | None]) -> int:
    return hash_of(sorted(order.items()))


def recipe_of(params: FeedParams, batches: int = 1) -> Recipe:
    """A feed's recipe. One that the first release began keeps that order for its `batches`."""
    if params.recipe:
        return params.recipe
    recipe = Recipe({name: value for name, value in params.order.items() if name != "epochs"})
    return _with_legacy(recipe, LegacyOrder(params.order.get("rows")), batches)


def inherit(params: FeedParams, saved: Recipe, *, batch_size: bool = False) -> Recipe:
    """The recipe of a feed that goes on from one with `saved`, and with its `batch_size` if so."""
    own = recipe_of(params)
    if batch_size:
        own = replace(own, arguments=own.arguments | {"batch_size": saved.batch_size})
    offered = params.legacy or own.legacy
    legacy = saved.legacy and offered and replace(offered, batches=saved.legacy.batches)
    reweights = None if own.reweights is None else saved.reweights or ()
    return replace(own, legacy=legacy, reweights=reweights)


def resumed(params: FeedParams, mark: Watermark, *, batch_size: bool) -> Recipe:
    """The recipe under which a feed goes on from a saved position, as `inherit` gives it.

    Whether that gives the rows which the position counts is for `conflicts` to say.
    """
    own = recipe_of(params)
    if params.recipe is None or not (mark.feed or mark.recipe):
        return own
    if mark.feed is None:
        return _resumed_from_first_release(params, mark, batch_size)
    recipe = inherit(params, mark.feed, batch_size=batch_size)
    if _only_adds_reweights(own, mark.feed, mark):
        recipe = replace(recipe, reweights=own.reweights)
    return recipe if mark.needs_recipe else replace(recipe, legacy=own.legacy)


def _only_adds_reweights(own: Recipe, saved: Recipe, mark: Watermark) -> bool:
    """Whether a feed has a state's reweights, and any others were made after the state's rows.

    It then keeps them: it may come from a later checkpoint, or a rank may load late.
    """
    made, count = own.reweights or (), len(saved.reweights or ())
    return made[:count] == (saved.reweights or ()) and all(
        later.place >= mark.reach for later in made[count:]
    )


def conflicts(recipe: Recipe, mark: Watermark) -> str | None:
    """None if a recipe gives the rows that a saved position counts. Otherwise, what differs.

    That is empty for a position that has only a hash. At an epoch's start only the source matters.
    """
    if (saved := mark.feed) is None:
        return None if mark.recipe in (0, hash_order(recipe.order)) else ""
    if not mark.needs_recipe:
        saved = Recipe({"rows": saved.arguments.get("rows")}, saved.source)
        recipe = replace(recipe, legacy=None)
    return show_differences(saved.order, recipe.order, saved.source, recipe.source) or None


def show_differences(
    saved: Mapping[str, object],
    own: Mapping[str, object],
    saved_source: SourceFingerprint,
    own_source: SourceFingerprint,
) -> str:
    """Name the arguments and the parts of a source that differ. Empty if none does."""
    found = [
        f"{name}={value!r}, not {own.get(name)!r}"
        for name, value in saved.items()
        if value != own.get(name)
    ]
    found += _source_differences(saved_source, own_source)
    return abbreviate((f"and {text}" if n else text for n, text in enumerate(found)), len(found), 4)


def _source_differences(saved: SourceFingerprint, own: SourceFingerprint) -> Iterator[str]:
    for name, value in saved.exact.items():
        if value != (other := own.exact.get(name, value)):
            is_shown = not value.startswith("#") and len(value + other) <= 2 * _SHOWN_CHARACTERS
            yield f"{name}: {value}, not {other}" if is_shown else f"other {name}"
    for name, hashes in saved.sampled.items():
        pairs = list(zip(hashes.split(), own.sampled.get(name, "").split(), strict=False))
        # An augmentation that is seldom applied may have left the first two readings equal.
        if pairs and sum(before != now for before, now in pairs) >= 0.75 * len(pairs):
            yield f"other {name}"


def _resumed_from_first_release(params: FeedParams, mark: Watermark, batch_size: bool) -> Recipe:
    """Such a state has only a hash of its feed's arguments, so its batch size is searched for."""
    recipe = own = recipe_of(params)
    order = replace(own, legacy=params.legacy or own.legacy).order
    others = [mark.base // (mark.batch or 1), *range(1, _MOST_BATCH_SIZE + 1)] if batch_size else []
    for size in chain([own.batch_size], others):
        if hash_order(order | {"batch_size": size}) == mark.recipe:
            recipe = replace(own, arguments=own.arguments | {"batch_size": size})
            break
    legacy = own.legacy
    if params.legacy is None or (legacy and (legacy.batches > mark.batch or not legacy.rows)):
        return recipe
    return _with_legacy(recipe, params.legacy, _batches_reached(recipe, params.legacy, mark))


def _batches_reached(recipe: Recipe, legacy: LegacyOrder, mark: Watermark) -> int:
    """How many batches a position's rows lie in. Those of a shuffle's window may be an estimate."""
    rows, size = legacy.rows, recipe.batch_size
    if not rows or rows < 0 or mark.cursor == mark.reach - 1:
        return mark.batch + 1
    per_epoch = -(-rows // size)
    epoch, within = divmod(mark.batch, per_epoch)
    start = epoch * rows + within * size
    last = (mark.reach - 1) * start // mark.base if mark.base else mark.reach - 1
    return max(mark.batch, last // rows * per_epoch) + 1


def _with_legacy(recipe: Recipe, legacy: LegacyOrder, batches: int) -> Recipe:
    """A recipe in which every epoch that has one of the first `batches` is in the legacy order."""
    per_epoch = -(-max(legacy.rows or 1, 1) // recipe.batch_size)
    whole = min(-(-batches // per_epoch) * per_epoch, 2**62)
    reweights = recipe.reweights and tuple(each for each in recipe.reweights if each.batch >= whole)
    return replace(recipe, legacy=replace(legacy, batches=whole), reweights=reweights)
