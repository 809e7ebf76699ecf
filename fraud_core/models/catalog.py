"""Every model family, simplest first. A family's framework is imported on first use."""

import difflib
import logging
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError

from fraud_core.errors import DoesNotApply, InputError
from fraud_core.models.neural.openmp import limit_openmp_spinning
from fraud_core.models.plugins import Plugin, find_plugins

if TYPE_CHECKING:
    from fraud_core.config.dataset import DatasetConfig
    from fraud_core.models.base import Model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFamily:
    title: str
    location: str  # module:class, relative to fraud_core.models unless it is a plug-in.
    presets: tuple[str, ...] = ()  # Besides "default". A plug-in's are on its class only.
    parents: tuple[str, ...] = ()  # Base models: families whose scores are its inputs.
    blends_all: bool = False  # Every other model of the run is a base model.
    prefers_gpu: bool = False
    is_default: bool = False
    has_pretrained_base: bool = False  # `Settings.system_one_base` can replace it.
    plugin: Plugin | None = None

    def import_class(self) -> "type[Model]":
        if not self.plugin:
            with limit_openmp_spinning():
                return pkgutil.resolve_name(f"fraud_core.models.{self.location}")
        from fraud_core.models.base import Model

        subject = f"The plug-in {self.plugin.name!r} of {self.plugin.requirement}"
        try:
            model_class = pkgutil.resolve_name(self.location)
        except (ImportError, AttributeError) as error:
            raise InputError(f"{subject} cannot be imported ({error}): reinstall it") from error
        is_model = isinstance(model_class, type) and issubclass(model_class, Model)
        if not (is_model and "default" in getattr(model_class, "presets", ())):
            raise InputError(
                f"{subject} is invalid: {self.location} must be a subclass of `Model` with a "
                '"default" preset'
            )
        return model_class

    def list_presets(self) -> tuple[str, ...]:
        return tuple(self.import_class().presets) if self.plugin else ("default", *self.presets)


_BUILT_IN_FAMILIES = {
    "logistic": ModelFamily(
        "Logistic regression", "logistic:Logistic", ("article",), is_default=True
    ),
    "xgboost": ModelFamily(
        "XGBoost", "xgboost.model:BaggedXGBoost", ("tuned", "card", "article"), is_default=True
    ),
    "gru": ModelFamily("GRU", "neural.gru.model:Gru", ("article",), is_default=True),
    "tab_transformer": ModelFamily(
        "TabTransformer", "neural.tab_transformer:TabTransformer", ("article",)
    ),
    "ft_transformer": ModelFamily(
        "FT-Transformer", "neural.ft_transformer:FtTransformer", ("article",)
    ),
    "system_one": ModelFamily(
        "System One",
        "system_one.model:SystemOne",
        ("card", "cpu", "gpu"),
        parents=("xgboost",),
        prefers_gpu=True,
        has_pretrained_base=True,
    ),
    "system_one_blend": ModelFamily(
        "System One blend", "system_one.blend:SystemOneBlend", parents=("xgboost", "system_one")
    ),
    "ensemble": ModelFamily("Ensemble", "ensemble:Ensemble", blends_all=True, is_default=True),
}


class _FamilyCatalog(Mapping[str, ModelFamily]):
    """The built-in families and the plug-ins. Looking up a built-in scans no entry point."""

    def __getitem__(self, name: str) -> ModelFamily:
        return _BUILT_IN_FAMILIES.get(name) or self._families[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._families)

    def __len__(self) -> int:
        return len(self._families)

    @cached_property
    def _families(self) -> dict[str, ModelFamily]:
        families = dict(_BUILT_IN_FAMILIES)
        for plugin in find_plugins():
            if plugin.name in families:
                logger.warning(
                    "The plug-in %r of %s is ignored: another model family has that name",
                    plugin.name,
                    plugin.requirement,
                )
            else:
                families[plugin.name] = ModelFamily(plugin.name, plugin.location, plugin=plugin)
        # The ensemble is trained last, so that it blends the plug-ins too.
        return dict(sorted(families.items(), key=lambda item: item[1].blends_all))


FAMILIES = _FamilyCatalog()


class ModelSpec(BaseModel, frozen=True):
    """A model family with a preset, written `xgboost` or `xgboost:card`.

    Args:
        family: The name of a built-in family or a plug-in.
        preset: One of the family's presets.

    Example:
        >>> ModelSpec.parse("xgboost:card").name
        'xgboost-card'
    """

    family: str
    preset: str = "default"

    @property
    def name(self) -> str:
        """The model's name in leaderboards, directories and MLflow."""
        return self.family if self.preset == "default" else f"{self.family}-{self.preset}"

    @classmethod
    def parse(cls, text: str) -> "ModelSpec":
        """Parse `FAMILY` or `FAMILY:PRESET`.

        Returns:
            The spec, with the preset "default" if `text` names none.

        Raises:
            InputError: The family or the preset does not exist.
        """
        family, _, preset = text.strip().lower().partition(":")
        if family not in FAMILIES:
            raise InputError(f"There is no model {family!r}: choose from {', '.join(FAMILIES)}")
        if preset and preset not in (presets := FAMILIES[family].list_presets()):
            raise InputError(f"{family} has no preset {preset!r}: choose from {', '.join(presets)}")
        return cls(family=family, preset=preset or "default")


def choose_models(names: Sequence[str] = ()) -> list[ModelSpec]:
    """Return the named models and their base models, in training order.

    Empty `names` selects the default families, and "all" every family.
    """
    if list(names) == ["all"]:
        names = list(FAMILIES)
    names = names or [name for name, family in FAMILIES.items() if family.is_default]
    specs = list(dict.fromkeys(map(ModelSpec.parse, names)))
    required_parents = {parent for spec in specs for parent in FAMILIES[spec.family].parents}
    specs += [
        ModelSpec(family=family) for family in required_parents - {spec.family for spec in specs}
    ]
    return sorted(specs, key=lambda spec: list(FAMILIES).index(spec.family))


def select_parents(spec: ModelSpec, finished: Sequence[ModelSpec]) -> list[ModelSpec]:
    """Return the base models of `spec` among `finished`: the first of each parent family."""
    family = FAMILIES[spec.family]
    if family.blends_all:
        return list(finished)
    first_by_family = {parent.family: parent for parent in reversed(finished)}
    if missing := [parent for parent in family.parents if parent not in first_by_family]:
        raise DoesNotApply(f"It builds on {missing[0]}, which did not run")
    return [first_by_family[parent] for parent in family.parents]


def get_setting_overrides(dataset: "DatasetConfig", spec: ModelSpec) -> dict[str, Any]:
    """Return `dataset.model_settings` for `spec`: its family's table, then its preset's."""
    overrides: dict[str, Any] = {}
    for name in sorted(dataset.model_settings, key=lambda name: ":" in name):
        if (named := _parse_table_name(name)) == spec or (
            named.family == spec.family and ":" not in name
        ):
            overrides |= dataset.model_settings[name]
    return overrides


def validate_model_settings(dataset: "DatasetConfig") -> None:
    """Raise `InputError` if `dataset.model_settings` has an unknown model or an invalid setting."""
    for spec in map(_parse_table_name, dataset.model_settings):
        create_model(spec, get_setting_overrides(dataset, spec))


def create_model(spec: ModelSpec, overrides: Mapping[str, Any]) -> "Model":
    """Return an unfitted model with the settings of `spec.preset`, updated by `overrides`."""
    model_class = FAMILIES[spec.family].import_class()
    preset = model_class.presets[spec.preset]
    try:
        return model_class(type(preset).model_validate(preset.model_dump() | dict(overrides)))
    except ValidationError as error:
        first_error = error.errors()[0]
        setting = str(first_error["loc"][0]) if first_error["loc"] else "values"
        problem = first_error["msg"].removeprefix("Value error, ")
        if first_error["type"] == "extra_forbidden":
            names = sorted(type(preset).model_fields)
            closest = difflib.get_close_matches(setting, names, n=1)
            fix = f"did you mean `{closest[0]}`?" if closest else f"choose from {', '.join(names)}"
            problem = f"no such setting; {fix}"
        raise InputError(f"Setting {setting} of {spec.name}: {problem}") from error


def _parse_table_name(name: str) -> ModelSpec:
    try:
        return ModelSpec.parse(name)
    except InputError as error:
        raise InputError(f"[model_settings.{name}] is invalid. {error}") from None
