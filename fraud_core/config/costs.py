"""The costs, capacity or fixed threshold from which the decision policy is fitted."""

from fraud_core.config.section import ConfigSection, define_option


class CostConfig(ConfigSection, frozen=True):
    review_cost: float | None = define_option("Cost of reviewing a row.", ge=0, allow_inf_nan=False)
    decline_cost: float | None = define_option(
        "Cost of declining a legitimate row.", ge=0, allow_inf_nan=False
    )
    reviews_per_day: int | None = define_option("Most rows that the team can review a day.", ge=0)
    threshold: float | None = define_option(
        "Review above this probability, in place of the cost policy.", ge=0, le=1
    )
