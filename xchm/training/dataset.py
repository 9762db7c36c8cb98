"""What a learner learns from: cached patches, their split, and the scaling of inputs and labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from msgspec import structs
from numpy.random import Generator
from scipy.ndimage import maximum_filter, uniform_filter

from xchm.core.validation import is_height, quantity_of
from xchm.errors import CubeError
from xchm.imagery.slots import Slot
from xchm.model.footprint import Footprint, Region
from xchm.model.model import Model
from xchm.model.spec import SENTINEL_2, InputGroup, Spec, Target
from xchm.networks.inputs import Observations, Scaling, Transform, transformed
from xchm.reference.labels import LabelOptions
from xchm.reference.quantities import common_units
from xchm.training.cache import CONTEXT, Cache, CachedPatches, Part, Patch, cache_patches
from xchm.training.sampler import thin_dates
from xchm.training.sites import Site
from xchm.training.split import HELD_OUT, BlockSplit, SplitConfig, split_labels
from xchm.uncertainty import applicability
from xchm.uncertainty.applicability import Applicability
from xchm.uncertainty.calibration import Calibration, Residuals
from xchm.uncertainty.correlogram import Correlation

_LABELS, _SPECTRA = 100_000, 200_000  # The sizes of the samples for scaling.
_NEARBY = 15  # The side in pixels over which the labels' density is taken.
_CELLS, _DRAWS = 8000, 65  # The sample for applicability, and its number of sets of dates.
_BRIGHTNESS = 0.1  # By about this share, the dates of another year may be lighter or darker.


@dataclass(frozen=True, eq=False)
class LabelledDataset:
    """Labelled patches in a cache, split into blocks, and how a model reads and scales them."""

    cache: Cache
    sites: Sequence[Site]
    cached: CachedPatches
    split: BlockSplit
    inputs: tuple[InputGroup, ...]
    target: Target

    @property
    def scalings(self) -> list[Scaling]:
        return [group.scaling for group in self.inputs]

    def footprints(self) -> tuple[Footprint, Footprint]:
        """Give the pixels that were trained on, with the buffers, and those that calibrate."""

        def labelled(patch: Patch, parts: Sequence[Part]) -> np.ndarray:
            return np.any([np.isfinite(patch.load(self.cache, part)) for part in parts], 0)

        def footprint(parts: Sequence[Part], without: Sequence[Part] = ()) -> Footprint:
            regions = []
            for i, site in enumerate(self.sites):
                own = (patch for patch in self.cached.patches if patch.site == i)
                masks = ((p.window, labelled(p, parts) & ~labelled(p, without)) for p in own)
                regions.append(Region.of(site.cube.grid, site.landscape, masks))
            return Footprint(tuple(regions))

        calibrating = [Part.VALIDATION] if self.split.keeps_test_apart else HELD_OUT
        return footprint([Part.LABELS], HELD_OUT), footprint(calibrating)


@dataclass(frozen=True, eq=False)
class TrainingDataset(LabelledDataset):
    """``density`` is the labelled share of the pixels around a training label, on average."""

    percentiles: np.ndarray
    density: float


def build_dataset(
    cache: Cache,
    sites: Sequence[Site],
    slots: tuple[Slot, ...],
    label_options: LabelOptions,
    split_config: SplitConfig,
    init: Model | None,
    generator: Generator,
) -> TrainingDataset:
    """Cache the imagery around the labels, split them, and measure them on the training part."""
    start = init.spec if init else None
    cached = cache_patches(cache, sites, len(slots))
    split = split_labels(cache, sites, cached.patches, split_config, start, generator)
    labels, density, spectra = _sample(cache, split)
    if start:
        groups = [structs.replace(g, slots=slots) if g.slots else g for g in start.inputs]
    else:
        groups = list(_input_groups(sites[0], slots, spectra))
    inputs = structs.replace(groups[0], min_slots=cached.min_slots), *groups[1:]
    signed = any(np.nanmin(patch.load(cache, Part.TRAINING)) < 0 for patch in split.counts)
    target = _target(sites, label_options, labels, signed, start)
    percentiles = np.percentile(labels, np.arange(101))
    return TrainingDataset(cache, sites, cached, split, inputs, target, percentiles, density)


def build_calibration_dataset(
    cache: Cache, sites: Sequence[Site], spec: Spec, generator: Generator
) -> LabelledDataset:
    """Hold out all labels that the model has not been trained on."""
    cached = cache_patches(cache, sites, len(spec.slots), spec.min_slots)
    split = split_labels(cache, sites, cached.patches, SplitConfig("calibration"), spec, generator)
    return LabelledDataset(cache, sites, cached, split, spec.inputs, spec.target)


def _sample(cache: Cache, split: BlockSplit) -> tuple[np.ndarray, float, list[np.ndarray]]:
    """Draw training labels, and give them, their density, and each group's (sample, channel)."""
    total, generator = sum(split.counts.values()), np.random.default_rng(0)
    values, densities, spectra = [], [], []
    for patch, count in split.counts.items():
        labels, centres = patch.load(cache, Part.TRAINING), patch.load(cache, Part.CENTRES)
        some = generator.permutation(centres)[: -(-count * _LABELS // total)]
        values.append(labels.flat[some])
        labelled = np.zeros(labels.shape, np.float32)
        labelled.flat[centres] = 1
        densities.append(uniform_filter(labelled, _NEARBY).flat[some])
        few = some[: -(-count * _SPECTRA // (total * len(patch.days)))]
        rows, columns = np.unravel_index(few, labels.shape)
        groups = (
            Observations.from_stored(a[:, :, rows, columns, None]) for a in patch.arrays(cache)
        )
        spectra.append([np.moveaxis(group.values, 1, -1)[group.valid] for group in groups])
    density = float(np.concatenate(densities).mean() - 1 / _NEARBY**2)
    by_group = [np.concatenate(parts) for parts in zip(*spectra, strict=True)]
    return np.concatenate(values).astype(np.float64), density, by_group


def _input_groups(
    site: Site, slots: tuple[Slot, ...], spectra: Sequence[np.ndarray]
) -> Iterator[InputGroup]:
    def group(name: str, channels: Sequence[str], how: Transform, sample: np.ndarray) -> InputGroup:
        if not len(sample):
            raise CubeError(f"{name} is missing wherever there are labels. Check its area.")
        values = transformed(torch.from_numpy(sample), how).numpy().astype(np.float64)
        mean = values.mean(0)
        std = values.std(0).clip(min=1e-4 * abs(mean) + 1e-9 if how == "linear" else 0.01)
        scaling: Any = {"mean": tuple(mean.tolist()), "std": tuple(std.tolist())}
        return InputGroup(
            name=name, sensor=name, channels=tuple(channels), transform=how, **scaling
        )

    optical = group(SENTINEL_2, site.reader.bands, "reflectance", spectra[0])
    yield structs.replace(optical, slots=slots, level=site.cube.level)
    for found, sample in zip(site.reader.covariates, spectra[1:], strict=True):
        scaled = group(found.name, found.channels, found.transform, sample)
        yield structs.replace(scaled, slots=found.slots, units=found.units)


def _target(
    sites: Sequence[Site],
    options: LabelOptions,
    sample: np.ndarray,
    signed: bool,
    start: Spec | None,
) -> Target:
    """Describe the target, not yet calibrated. A model that is fine-tuned keeps its scaling."""
    labels = [site.labels for site in sites]
    name, units = options.target, common_units(found.units for found in labels)
    mean, std = float(sample.mean()), float(sample.std()) or 1.0
    non_negative = is_height(name) or not signed
    if start and (old := start.target).name == name and units in (None, old.units):
        units, mean, std = old.units, old.mean, old.std
        non_negative = non_negative and old.non_negative
    return Target(
        name=name,
        units=units,
        quantity=quantity_of(name, units),
        non_negative=non_negative,
        mean=mean,
        std=std,
        calibration=Calibration((1.0,), (1.0,), Residuals.gaussian()),
        correlation=Correlation((0.0,), (1.0,), 1.0),
        definition=options.aggregate,
        ceiling=None if options.ceiling is None else float(options.ceiling),
        cell=next((float(found.cell) for found in labels if found.cell), None),
        rh=next((found.rh for found in labels if found.rh is not None), None),
    )


def fit_dataset_applicability(dataset: LabelledDataset) -> Applicability:
    """Learn what the imagery around the labels looks like.

    It is drawn with all dates, and with as few as the model accepts in the light of other years.
    """
    cache, counts, min_slots = dataset.cache, dataset.split.counts, dataset.cached.min_slots
    generator, total, spectra, cells = np.random.default_rng(0), sum(counts.values()), [], 0
    for patch, count in counts.items():
        corner = patch.grid.corner
        labelled_rows, labelled_columns = np.nonzero(np.isfinite(patch.load(cache, Part.LABELS)))
        means = applicability.cell_means(patch.arrays(cache)[0], corner)
        near = np.zeros(means.shape[2:], bool)
        rows, columns = applicability.cells_of(patch.grid.shape, corner)
        near[rows[labelled_rows], columns[labelled_columns]] = True
        means = means[:, :, maximum_filter(near, 2 * (CONTEXT // applicability.CELL) - 1)]
        cells, slots = cells + means.shape[2], len(means)
        draws = _DRAWS if slots > 1 else 1
        for draw in range(draws):
            kept = int(generator.integers(min(min_slots, slots - 1), slots)) if draw else slots
            dates = thin_dates(slots, kept, draw % 2 == 1, generator)
            some = generator.permutation(means.shape[2])[: -(-_CELLS * count // (total * draws))]
            found, seen = applicability.cell_spectra(means[:, :, some][dates])
            light = generator.normal(0, _BRIGHTNESS if draw else 0, len(some))
            spectra.append((found + light)[:, seen])
    return applicability.fit_applicability(np.concatenate(spectra, 1), cells)
