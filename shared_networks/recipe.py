"""A bundle's facts, as types. Triples are in the network's axis order (z, y, x)."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from shared_networks.values import checked, escaped, unescaped

Size = tuple[PositiveInt, PositiveInt, PositiveInt]
Millimetres = tuple[PositiveFloat, PositiveFloat, PositiveFloat]
Fraction = Annotated[float, Field(ge=0, le=1)]
Axes = tuple[Literal[0, 1, 2], ...]
Table = Literal["CardiacFunctiond", "Asymmetryd"]  # our postprocessing parts that write a table. Each takes the task


class Facts(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def but(self, **changes: Any) -> Self:
        """A checked copy with some fields changed."""
        return checked(type(self).__name__.lower(), {**dict(self), **changes}, type(self))

    def to_config(self) -> dict[str, Any]:
        target = f"shared_networks.{type(self).__name__}.from_config"
        return {"_target_": target, **escaped(self.model_dump(mode="json"))}

    @classmethod
    def from_config(cls, **fields: Any) -> Self:
        return checked(cls.__name__.lower(), unescaped(fields), cls)


class Structure(Facts):
    """What one label value marks in the user's files."""

    value: PositiveInt
    name: str


class Region(Facts):
    """A union of structures that is scored as one, such as a whole tumour."""

    name: str
    values: tuple[PositiveInt, ...]


class Intensity(Facts):
    """How each channel is scaled, after clipping. `fixed` uses the given mean and deviation."""

    rule: Literal["zscore", "zscore_nonzero", "minmax", "fixed"] = "zscore"
    clip: tuple[float, float] | None = None
    mean: float = 0.0
    deviation: PositiveFloat = 1.0
    zscored_channels: tuple[int, ...] = ()  # which this rule is not for, such as a PET beside a CT


class Task(Facts):
    """What weights mean: how a scan becomes their input, and what their classes stand for."""

    modality: Literal["CT", "MR"]
    channels: tuple[str, ...] = Field(min_length=1)
    structures: tuple[Structure, ...] = Field(min_length=1)  # class i + 1 is structures[i]; class 0 is background
    regions: tuple[Region, ...] = ()
    axes: str = "SAR"  # the body direction toward which each network axis runs
    slices_first: bool = False  # a thick-slice scan's slice axis becomes z, whichever body axis is nearest
    spacing_mm: Millimetres  # also assumed for files that hold no geometry
    # `cubic` takes the nearest of thick slices. `in_plane` is linear, but keeps slices that are about as thick.
    resample: Literal["linear", "cubic", "in_plane", "never"] = "linear"
    crop_to_nonzero: bool = False
    intensity: Intensity = Intensity()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sorted("RLAPSI".find(letter) // 2 for letter in self.axes) != [0, 1, 2]:
            raise ValueError(f"axes is {self.axes!r}, but needs one letter from each of R/L, A/P and S/I")
        if len(set(self.label_values)) != len(self.label_values):
            raise ValueError(f"label values {self.label_values[1:]} repeat")
        return self

    @property
    def label_values(self) -> tuple[int, ...]:
        """The user's value for each class, background first."""
        return (0, *(structure.value for structure in self.structures))

    @property
    def label_names(self) -> dict[int, str]:
        return {structure.value: structure.name for structure in self.structures}

    def meaning(self) -> dict[str, Any]:
        """The facts that weights depend on. Regions only concern scoring."""
        return self.model_dump(mode="json", exclude={"regions"})


class Profile(Facts):
    """The range of the training data, smallest and largest, against which scans and masks are judged."""

    spacing_mm: tuple[Millimetres, Millimetres]
    extent_mm: tuple[Millimetres, Millimetres]
    volumes_ml: tuple[tuple[float, float], ...] = ()  # for each structure, where known
    # Left out when empty, so that earlier bundles keep their keys.
    enclosed: bool = Field(default=False, exclude_if=lambda value: not value)  # no label touches its scan's edge
    whole_scan_bundle: str = Field(default="", exclude_if=lambda name: not name)  # for scans that are too large


class Site(Facts):
    """A place that is segmented in a crop of its own, such as one side's organ. It holds one connected object."""

    name: str
    centre_mm: tuple[float, float, float]  # on the template: to the right, the front and the head


class Search(Facts):
    """How weights that know only crops take a whole scan: a template is fitted to it, and shows where to crop."""

    subject: str  # what the template shows, as in "no ... was found"
    template: str = Field(pattern=r"^template/\w[\w.-]*$")  # a scan in the bundle, zero outside what is to be matched
    sites: tuple[Site, ...] = Field(min_length=1)
    crop_size: Size  # in the network's voxels
    # Of the scaled training crops, for a second crop: the least value, the object's median, the 90th percentile nearby.
    levels: tuple[float, float, float] | None = None
    # A Gaussian's sigma in voxels, for a second crop. The finest detail is what a tilted or coarse scan loses.
    smoothing: float = Field(default=0, ge=0)
    refused_below: Fraction = 0.4  # the correlation of the scan with the fitted template
    flagged_below: Fraction = 0.65
    crop_bundle: str = ""  # the bundle to name where a scan may already be a crop

    def task_of(self, task: Task) -> Task:
        """For the whole scan, which keeps its voxels and values. Labels count from 1, through each site in turn."""
        names = [f"{site.name} {structure.name}" for site in self.sites for structure in task.structures]
        each = len(task.structures)
        return task.but(
            structures=[Structure(value=value, name=name) for value, name in enumerate(names, 1)],
            regions=[
                Region(name=site.name, values=tuple(range(index * each + 1, (index + 1) * each + 1)))
                for index, site in enumerate(self.sites)
            ],
            resample="never",
            crop_to_nonzero=False,
            intensity=task.intensity.but(rule="fixed", mean=0, deviation=1),
        )

    def profile_of(self, profile: Profile | None) -> Profile | None:
        """For the whole scan, which cannot be too fine or too large."""
        return profile and profile.but(
            spacing_mm=((1e-6,) * 3, profile.spacing_mm[1]),
            extent_mm=(profile.extent_mm[0], (1e6,) * 3),
            volumes_ml=profile.volumes_ml * len(self.sites),
        )


class Network(Facts):
    """Any importable network that maps (batch, channels, z, y, x) to logits, and the patch that it takes."""

    target: str
    arguments: dict[str, Any]
    patch_size: Size

    def build(self) -> Any:
        """The network, with fresh weights."""
        from monai.utils import instantiate

        return instantiate(self.target, "default", **self.arguments)


class Fold(Facts):
    """Patients by key. Without a `train` list, everyone who is not held out trains."""

    train: tuple[int, ...] | None = None
    validation: tuple[int, ...] = ()
    test: tuple[int, ...] = ()


class Split(Facts):
    """Who trains, who chooses checkpoints, and who is only scored.

    `shuffle` deals patients into `count` folds, and validates on one, unless the dataset lists its own folds.
    Published splits list their `folds`, keyed by the `number` in a patient's name or by `rank`, from 1, among the
    sorted paths.
    """

    by: Literal["shuffle", "number", "rank"] = "shuffle"
    count: PositiveInt = 5
    folds: tuple[Fold, ...] = ()
    numbers_per_patient: PositiveInt = 1  # with 2, cases 2k - 1 and 2k are one person
    spare_validation: bool = False  # where a published split has no validation, one in `count` training patients does


class Augment(Facts):
    """One random change, with a strength drawn uniformly from `range`.

    `rotate` is in degrees about each of `axes`; `scale` and `low_resolution` act along `axes`; `mirror` flips each of
    `axes` with the given probability. `gamma` and `inverted_gamma` keep mean and deviation, and `plain_gamma` does not.
    `warp` moves voxels smoothly along `axes`, by up to so many millimetres. `bias` is a smooth field of brightness,
    up to this logarithm. `curve` bends the grey scale, and `enhancement` shifts each structure's own brightness, as a
    contrast agent does; both by up to so many deviations.
    """

    kind: Literal[
        "rotate",
        "scale",
        "mirror",
        "noise",
        "blur",
        "brightness",
        "shift",
        "contrast",
        "low_resolution",
        "gamma",
        "inverted_gamma",
        "plain_gamma",
        "warp",
        "bias",
        "curve",
        "enhancement",
    ]
    probability: Fraction
    range: tuple[float, float] = (0.0, 0.0)
    axes: Axes = (0, 1, 2)
    channel_probability: Fraction = 1.0


class Optimiser(Facts):
    """The rate rises over `warm_up` (a share of the run), then falls as (1 - progress) ** 0.9."""

    kind: Literal["sgd", "adamw", "muon"]
    learning_rate: PositiveFloat
    momentum: Fraction = 0.9
    weight_decay: float = 0.0
    clip_norm: PositiveFloat | None = None
    warm_up: Fraction = 0.0
    rate_set_at: Literal["step", "epoch_start", "epoch_end"] = "step"  # whose progress gives a step its rate


class Loss(Facts):
    """Soft Dice plus cross-entropy. `head_weights` has one entry for each output that is supervised."""

    dice_weight: float = 1.0
    cross_entropy_weight: float = 1.0
    dice_background: bool = False
    dice_over_batch: bool = False
    head_weights: tuple[float, ...] = (1.0,)


class EarlyPatch(Facts):
    """A smaller patch, which trains until this share of the run has passed."""

    size: Size
    until: float = Field(gt=0, lt=1)


class Training(Facts):
    """A run lasts `epochs`, or else a time on the clock. Without `steps_per_epoch`, an epoch has one patch a case."""

    batch_size: PositiveInt
    epochs: PositiveInt | None = None
    steps_per_epoch: PositiveInt | None = None
    optimiser: Optimiser
    loss: Loss = Loss()
    augmentation: tuple[Augment, ...] = ()
    foreground_share: Fraction = 0.0  # of each batch, centred on a labelled voxel
    label_crop_margin: int | None = None  # training patches stay within this many voxels of the label's box, in plane
    average_share: Fraction = 0.0  # weights are averaged over about this share of the steps so far
    prime_classifier: bool = False  # start it with a feature for each class, and a bias toward the background
    mixed_precision: bool = True
    keep: Literal["last", "best_dice", "lowest_loss"] = "best_dice"  # judged on validation cases, never on test cases
    # Left out when empty, since a run's folder is named after these fields.
    early_patches: tuple[EarlyPatch, ...] = Field(default=(), exclude_if=lambda patches: not patches)

    def patch_at(self, share: float, whole: Size) -> Size:
        return next((patch.size for patch in self.early_patches if share < patch.until), whole)

    @property
    def mirror_axes(self) -> Axes:
        return tuple(axis for step in self.augmentation if step.kind == "mirror" for axis in step.axes)


class Inference(Facts):
    overlap: float = Field(default=0.5, ge=0, lt=1)
    blend: Literal["logits", "probabilities"] = "logits"
    mirror_axes: Axes = ()
    largest_component: bool = False


class Credits(Facts):
    """What the model card says about the data."""

    dataset: str
    source: str = ""
    terms: str = ""  # of the data, and so of weights trained on it
    references: tuple[str, ...] = ()
    limits: tuple[str, ...] = ()


class Paper(Facts):
    """The published result that a bundle can reproduce. All figures are the authors'."""

    title: str
    parameters_m: float
    macs_g: float
    dice: float | None = None
    inference: Inference  # as used for the paper's table
    protocol: str  # a name in `evaluation.protocols`
    scored_values: tuple[int, ...] = ()  # where the table leaves some structures out
    departures: tuple[str, ...] = ()
    import_problem: str = ""  # why the authors' weights cannot be used, if so


class Recipe(Facts):
    name: str
    version: str = "0.1.0"
    description: str
    task: Task
    profile: Profile | None = None
    network: Network
    split: Split = Split()
    training: Training
    overlays: dict[str, Training] = {}  # further recipes, by file name, to lay over train.json
    inference: Inference = Inference()
    tables: tuple[Table, ...] = ()
    search: Search | None = None
    weights_from: str = ""  # a shipped bundle whose weights this one runs, until it has its own
    credits: Credits
    paper: Paper | None = None
