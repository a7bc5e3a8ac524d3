import pytest

from samestep import SamestepError
from tests.trl_adapter.support import train
from tests.trl_adapter.test_sft import EXPERTS, PACKING, Measuring


class Inner:
    def _compute_loss(self, *args):
        return super()._compute_loss(*args) + 1


@pytest.mark.parametrize(
    ("method", "case", "keywords", "message"),
    [
        ("SFT", {"activation_offloading": True}, {}, "`activation_offloading`"),
        (
            "SFT",
            PACKING | {"model": EXPERTS, "pad_to_multiple_of": 8},
            {},
            "counts padding in the routers' balance",
        ),
        ("SFT", {"train_sampling_strategy": "group_by_length"}, {}, "LengthGroupedSampler"),
        ("SFT", {}, {"loss": len}, "takes no `loss`"),
        ("SFT", {}, {"batch_size": None}, "Pass `batch_size`"),
        ("DPO", {"loss_type": ["ipo", "sft"]}, {"mixin": Inner}, "Inner changes the loss"),
        ("DPO", {"loss_type": ["later"]}, {}, r'"later"` of TRL \d'),
        ("DPO", {"loss_type": ["aot"], "model": EXPERTS}, {}, "aot.*router_aux_loss_coef"),
        ("DPO", {"loss_type": ["aot"]}, {"mixin": Measuring}, "`compute_loss`.* of your own"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(tmp_path, method, case, keywords, message):
    with pytest.raises(SamestepError, match=message):
        train(tmp_path, method, case, 2, **keywords)
