"""The values that fill arrays where a token or an anchor doesn't exist."""

PAD = -1  # a token id beyond a sentence's end
ABSENT = -1e9  # the logit of a missing anchor or pair: finite, so that no gradient is NaN
