"""The views that select the masks to fuse and the layers to rank."""

from functools import partial

from napari.layers import Labels, Layer

from ..._utils.errors import InputError
from ..._utils.types import Array
from ...fusion.fuse import PRESETS, agreement_map
from ...options import Choice, FusionOptions, get_option_specs
from ...workbench import messages
from ...workbench.results import CandidateResult
from ..forms import CheckList, create_option_control, display_value
from ..layer_io.metadata import get_layer_role, get_metadata, make_metadata
from ..layer_roles import has_ground_truth_name
from ..layouts import TextLabel, make_column, make_row
from ..session import Session
from .base import SessionView

_MODALITY_DESCRIPTIONS = {
    "SEM": "electron micrographs",
    "UV": "fluorescence under ultraviolet",
    "VIS": "colour in visible light",
}


class PresetView(SessionView):
    """One button for each fusion preset of Beneš & Zitová (2015)."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.buttons = {
            key: self.make_action_button(
                f"{key} preset",
                partial(session.run_preset, key),
                f"For {_MODALITY_DESCRIPTIONS[key]}: the vote of {', '.join(voters)}.",
            )
            for key, voters in PRESETS.items()
        }
        self.setLayout(
            make_column(
                TextLabel("Presets of Beneš & Zitová (2015), without ground truth:"),
                make_row(*self.buttons.values()),
            )
        )


class FusionView(SessionView):
    """Fuses the checked results and layers, or shows their agreement map."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.voter_list = CheckList(max_rows=None)
        self.voter_list.changed.connect(self._mark_user_edited)
        self.method_combo = create_option_control(get_option_specs(FusionOptions)["method"])
        self.fuse_top_three_button = self.make_action_button(
            "Vote of the best three",
            lambda: session.fuse_results(None, self.method_combo.value),
            "The three best results that are not near-duplicates.",
        )
        self.fuse_button = self.make_action_button(
            "Vote of the checked",
            lambda: session.fuse_results(self.voter_list.value, self.method_combo.value),
        )
        self.agreement_button = self.make_action_button(
            "Agreement map", self._add_agreement_map, "Show where the checked masks disagree."
        )
        self._is_user_edited = False
        self._synced_result: CandidateResult | None = None
        self.setLayout(
            make_column(
                self.voter_list,
                make_row(self.method_combo, self.agreement_button),
                make_row(self.fuse_top_three_button, self.fuse_button),
            )
        )

    def update_controls(self) -> None:
        ranking, computed_results = self.store.ranking, self.store.computed_results
        stored_digests = {result.content_digest for result in computed_results.values() if result.packed_mask}
        layers = [
            layer
            for layer in self.session.layer_sync.get_mask_layers()
            if get_metadata(layer, "copy_of") not in stored_digests
        ]
        results = [
            result
            for result in self.store.sorted_results
            if result.packed_mask and result.name in computed_results
        ]
        self.voter_list.set_items(
            [
                *(Choice(layer, f"{layer.name} (layer)") for layer in layers),
                *(
                    Choice(
                        result.name,
                        f"{result.display_name}   {messages.format_primary_score(ranking, result.name)}",
                        result.summary,
                    )
                    for result in results
                ),
            ]
        )
        selected_result = self.store.selected_result
        if selected_result and selected_result.voters and selected_result is not self._synced_result:
            self._synced_result = selected_result
            display_value(
                self.voter_list,
                [
                    *selected_result.voters,
                    *(layer for layer in layers if layer.name in selected_result.voters),
                ],
            )
        elif not self._is_user_edited and not computed_results:
            display_value(self.voter_list, [layer for layer in layers if _is_default_voter(layer)])
        elif not self._is_user_edited and self._synced_result is None:
            display_value(self.voter_list, [])
        self.fuse_top_three_button.setEnabled(len(ranking.ranks) > 2)

    def _mark_user_edited(self) -> None:
        self._is_user_edited = True

    def _add_agreement_map(self) -> None:
        if len(self.voter_list.value) < 2:
            raise InputError("An agreement map needs at least two checked results or layers.")
        read_voters, roi = (
            self.session.make_results_reader(self.voter_list.value),
            self.session.layer_sync.roi,
        )
        assert roi
        transform_kwargs = roi.transform_kwargs

        def add_layer(disagreement: Array) -> None:
            self.session.viewer.add_image(
                roi.to_layer_data(disagreement),
                name="fraction of disagreeing voters",
                colormap={
                    "name": "disagreement",
                    "colors": [[0.94, 0.89, 0.26, 0], [0.94, 0.89, 0.26, 0.9], [0.84, 0.37, 0, 1]],
                },
                contrast_limits=(0, 0.5),
                rgb=False,
                metadata=make_metadata("overlay"),
                **transform_kwargs,
            )

        self.store.jobs.submit_function(
            "show agreement",
            lambda _: 1 - agreement_map([result.mask_or_labels for result in read_voters()]),
            add_layer,
            title="Comparing",
        )


class CandidateLayerView(SessionView):
    """The Labels layers that are ranked with the stored results."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.title_label = TextLabel("Layers to rank:")
        self.layer_list = CheckList(
            tooltip="Masks from other tools are scored like the results of methods.", max_rows=3
        )
        self.layer_list.changed.connect(self._update_excluded_layers)
        self.setLayout(make_column(self.title_label, self.layer_list))

    def update_controls(self) -> None:
        layers = self.session.layer_sync.get_candidate_layers()
        self.layer_list.set_items(Choice(layer, layer.name) for layer in layers)
        display_value(
            self.layer_list, [layer for layer in layers if layer not in self.settings.excluded_layers]
        )
        self.setVisible(bool(layers))

    def _update_excluded_layers(self) -> None:
        self.settings.excluded_layers = tuple(
            layer for layer in self.layer_list.choices if layer not in self.layer_list.value
        )


def _is_default_voter(layer: Layer) -> bool:
    return (
        isinstance(layer, Labels)
        and get_layer_role(layer) in (None, "opened")
        and not has_ground_truth_name(layer)
    )
