"The gradient types of ChainRules."
module NyStepChainRulesCoreExt

import NyStep: normalize_gradient
using ChainRulesCore: AbstractThunk, AbstractZero, Tangent, backing, canonicalize, unthunk

normalize_gradient(thunk::AbstractThunk) = normalize_gradient(unthunk(thunk))
normalize_gradient(::AbstractZero) = nothing
normalize_gradient(tangent::Tangent) = backing(canonicalize(tangent))

end
