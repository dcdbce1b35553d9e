"""The agents of a fictional outdoor gear shop, and their models, products and help articles."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelProfile:
    provider: str
    name: str
    response_name: str = ""
    tokens_per_second: int = 70
    has_prompt_cache: bool = True
    has_reasoning: bool = False


@dataclass(frozen=True)
class AgentProfile:
    name: str
    service: str
    model: ModelProfile
    instructions: str
    prompt_tokens: int
    """Simulated input tokens per call for the tool definitions and the full instructions."""
    has_checkpoints: bool = False
    version: str = "1.0"


GPT = ModelProfile("openai", "gpt-4o", "gpt-4o-2024-08-06")
GPT_MINI = ModelProfile("openai", "gpt-4o-mini", "gpt-4o-mini-2024-07-18", 110)
REASONING_MODEL = ModelProfile("openai", "o4-mini", "o4-mini-2025-04-16", 120, has_reasoning=True)
CLAUDE = ModelProfile("anthropic", "claude-sonnet-4-5", "claude-sonnet-4-5-20250929", 60)
GEMINI = ModelProfile("gcp.gemini", "gemini-2.5-flash", tokens_per_second=160, has_reasoning=True)
LLAMA = ModelProfile("vllm", "llama-3.3-70b-instruct", tokens_per_second=45, has_prompt_cache=False)
FINE_TUNED_MODEL = ModelProfile("vllm", "support-tuned-8b", tokens_per_second=140, has_prompt_cache=False)
DEPRECATED_MODEL = ModelProfile("openai", "gpt-3.5-turbo", "gpt-3.5-turbo-0125", has_prompt_cache=False)
EMBEDDING_MODEL = ModelProfile("openai", "text-embedding-3-small")

SUPPORT = AgentProfile(
    "support",
    "support-desk",
    GPT,
    "You help customers of a shop for outdoor gear. Look an order up before you act on it. Be brief and exact.",
    4200,
    has_checkpoints=True,
    version="2.4",
)
BILLING = AgentProfile(
    "billing",
    "billing-desk",
    CLAUDE,
    "You answer trade customers' questions on invoices and credit. Quote amounts as the ledger has them.",
    6800,
    has_checkpoints=True,
    version="1.7",
)
ADVISOR = AgentProfile(
    "advisor", "storefront", GEMINI, "You recommend gear from our catalogue. Never promise what is not in stock.", 3100
)
TRIAGE = AgentProfile("triage", "support-desk", GPT_MINI, "Name the queue and the urgency of this request.", 640)
REVIEWER = AgentProfile(
    "reviewer", "nightly-review", REASONING_MODEL, "Grade the day's tickets against the support handbook.", 24000
)
TRANSLATOR = AgentProfile(
    "translator", "help-centre", LLAMA, "Translate help articles. Keep product names as they are.", 900
)

PRODUCTS = [
    ("two-person tent", 289.0),
    ("down sleeping bag", 219.0),
    ("45 l rucksack", 139.0),
    ("rain shell", 179.5),
    ("head torch", 39.9),
    ("camping stove", 74.0),
    ("water filter", 49.5),
    ("sleeping mat", 112.0),
]
EXPENSIVE_PRODUCTS = [
    ("expedition tent", 849.0),
    ("touring kayak", 1190.0),
    ("ski touring set", 935.0),
    ("packraft", 690.0),
]

ARTICLES = {
    "returns": "Unused items can be returned within 60 days. The label is free, and refunds take 3 to 5 working days.",
    "damaged-goods": "Goods that arrive damaged are refunded or replaced in full. A photo is proof enough.",
    "warranty": "Tents, packs and stoves have a three-year warranty that covers seams, zips, poles and valves.",
    "shipping": "Orders placed by 14:00 leave the same day. Standard delivery takes 2 to 4 working days.",
    "care-down": "Wash down at 30 °C with down soap, and tumble dry on low with two tennis balls.",
    "price-match": "We match a lower price at another authorised dealer within 14 days of purchase.",
    "payment-terms": "Trade invoices are due in 30 days. Payment within 10 days earns a discount of 2%.",
}
