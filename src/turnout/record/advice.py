"""What each kind of finding costs, and what to do about it."""

from typing import NamedTuple


class Advice(NamedTuple):
    consequence: str
    in_training: str
    when_finished: str


_NOTHING = "Nothing needs doing."
BALANCE_MORE = "Raise the load-balancing coefficient, or use aux-loss-free balancing."
_WIDER_SCOPE = "Keep the specialisation, unless steps wait for one device. If they do, mix the batches more."
_PLACE = "Nothing needs doing on one device. turnout plan MODEL --record DIR --devices N plans several."
_PRUNE = "If they are idle on every kind of text that you need, turnout compress can prune them."

# Findings of these kinds at the level "info" are ordinary in a trained model.
MILD = {
    kind: Advice(consequence, _NOTHING, _NOTHING)
    for kinds, consequence in {
        ("overloaded", "underused"): "By itself that is harmless: no trained router is perfectly even.",
        ("pooled_domains", "pooled_sequences"): "That is mild specialisation, which is what experts are for.",
        ("unrouted",): "So few tokens hardly change the output.",
    }.items()
    for kind in kinds
}

# By kind. A collapse that leaves the router a real choice is "shared_expert".
ADVICE = {
    "diverged": Advice(
        "The model's output cannot be trusted.",
        "Go back to a checkpoint from before the NaN, lower the learning rate, and add a router z-loss.",
        "Try --dtype float32. If the NaN stays, the weights are damaged: get or convert them again.",
    ),
    "unrouted": Advice(
        "Those tokens skip the layer's routed experts, which usually harms the output.",
        "If the router is not meant to skip tokens, weaken its sparsity penalty or threshold.",
        "If the router is not meant to skip tokens, check that the model was converted and loaded whole.",
    ),
    "collapse": Advice(
        "Most of the layer's experts take memory and do next to nothing for this text.",
        f"{BALANCE_MORE} Restart from before the collapse, as idle experts stop learning.",
        _PRUNE,
    ),
    "shared_expert": Advice(
        "An expert that every token takes acts as a shared expert. That is critical in training, where it "
        "leaves the router fewer choices. In inference it costs time only under expert parallelism.",
        f"{BALANCE_MORE} If you want a shared expert, give the layer a real one.",
        "Nothing needs doing on one device. Never prune these experts.",
    ),
    "misleading_score": Advice(
        "A chart of the load-balancing loss alone would not show this imbalance.",
        "Log the max/mean load beside the loss. Aux-loss-free balancing acts on the counts themselves.",
        "Judge the layer by its counts, and not by its loss.",
    ),
    "pooled_layers": Advice(
        "A loss that pools the layers neither shows this imbalance nor corrects it.",
        "Take the load-balancing loss of each layer alone, as turnout.Balancer and turnout.hf.balance do.",
        "Judge each layer by its own load, and not by the model's aux_loss.",
    ),
    "unused": Advice(
        "Unused experts take memory, and do nothing for this text.",
        f"{BALANCE_MORE} An expert with no tokens gets no gradient, so act early.",
        _PRUNE,
    ),
    "overloaded": Advice(
        "A busy expert costs nothing on one device. It slows expert parallelism, and under a capacity limit "
        "it drops tokens.",
        BALANCE_MORE,
        _PLACE,
    ),
    "underused": Advice(
        "These experts take as much memory as the others, and do little.", BALANCE_MORE, _PRUNE
    ),
    "dropped": Advice(
        "A token loses the output of each expert that dropped it, so its result depends on its batch.",
        "Raise the capacity factor or the load-balancing coefficient, or train without a capacity limit.",
        "Lift the capacity limit for inference.",
    ),
    "pooled_domains": Advice(
        "The experts have specialised by domain. That does the output no harm, but a batch from one domain "
        "loads devices unevenly.",
        _WIDER_SCOPE,
        "When you prune or quantise, calibrate on every domain that you need.",
    ),
    "pooled_sequences": Advice(
        "Each sequence keeps to a few experts. That does the output no harm, but a batch of few sequences "
        "loads devices unevenly.",
        _WIDER_SCOPE,
        "Nothing needs doing on one device. On several, batch many sequences together.",
    ),
    "near_ties": Advice(
        "Another dtype, kernel or quantisation will route some tokens differently.",
        "In reinforcement learning, train on the routes that sampling took, with turnout.replay.",
        "Keep the routers unquantised, and compare models by their KL rather than by their routes.",
    ),
}
