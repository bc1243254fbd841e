"""A layer whose router leaves tokens without an expert."""

from turnout import MoE
from turnout.routers import Router


class ChoosyRouter(Router):
    """It takes only those of its top k whose probability reaches a threshold."""

    threshold = 0.0

    def choose(self, ranking, mask):
        probs, experts = ranking.softmax(-1).topk(self.top_k)
        return experts.masked_fill(probs < self.threshold, -1)


def choosy(threshold, **options):
    router = ChoosyRouter(8, 8, 2)
    router.threshold = threshold
    return MoE(8, 4, 8, 2, router=router, **options)
