"""Held-out messages for `local_routing.py`: model-labelled, and never used for tuning."""

# Each cast maps a persona to its description and to messages that ask for it.
CASTS = {
    "styles": {
        "friend": (
            "Casual, friendly chat about everyday life",
            [
                "Hey, how was your weekend?",
                "Can we just hang out and talk for a bit?",
                "I adopted a kitten yesterday and I'm so happy",
                "Drop the formalities, talk to me like a buddy",
                "What's your favourite pizza topping?",
                "ugh, mondays. I need a nap",
                "Switch to casual mode please",
                "My sister is visiting next week, I can't wait",
                "I'm bored, keep me company",
                "Good morning! Lovely weather today",
            ],
        ),
        "executive": (
            "Formal business writing and advice: emails, meetings, reports and strategy",
            [
                "Draft a note to the board about our third-quarter results",
                "How should I negotiate a contract with a supplier?",
                "I need an agenda for Tuesday's meeting",
                "Please use a professional tone from now on",
                "Help me ask my manager for a raise",
                "What should our pricing strategy be for next year?",
                "Reply to this client who is unhappy with the invoice",
                "Summarise the risks of the merger for investors",
                "Write a formal resignation letter",
                "We need to cut the marketing budget by ten percent",
            ],
        ),
        "engineer": (
            "Technical support for computers, software, networks and code",
            [
                "My laptop won't boot after the update",
                "Why does this Python script throw a KeyError?",
                "The wifi keeps dropping every few minutes",
                "How do I undo my last git commit?",
                "I want to talk to tech support",
                "The printer says offline but it's plugged in",
                "What is the difference between TCP and UDP?",
                "My database query takes forty seconds",
                "The app crashes whenever I open settings",
                "How do I install Docker on Ubuntu?",
            ],
        ),
        "poet": (
            "Creative writing and brainstorming: poems, stories, names and ideas",
            [
                "Write a haiku about autumn rain",
                "I need a plot twist for my fantasy novel",
                "Let's brainstorm names for a bakery",
                "Tell me a bedtime story about a dragon",
                "Can you make up song lyrics about the sea?",
                "Be imaginative for a moment",
                "Invent a villain for my comic",
                "What rhymes with silver?",
                "Describe a sunset as if it were a person",
                "Give me some wild ideas for a costume party",
            ],
        ),
    },
    "airline": {
        "booking": (
            "Search for flights, book a ticket or change a reservation",
            [
                "I want to fly to Lisbon on the third of May",
                "Can I move my trip to Friday?",
                "Two seats to Tokyo please",
                "Is there a direct flight from Denver to Miami?",
                "Book me on the earliest plane tomorrow",
                "I need to change the date on my reservation",
                "What's the cheapest way to get to Rome in June?",
                "Add my wife to the same itinerary",
            ],
        ),
        "baggage": (
            "Lost, delayed or damaged luggage, and baggage allowances",
            [
                "My suitcase never came out on the belt",
                "How heavy can my carry-on be?",
                "The wheel of my bag was broken when I got it back",
                "Can I bring skis?",
                "Where is my luggage?",
                "How many bags can I check?",
                "I left my backpack in the overhead bin",
                "My case ended up in Madrid and I'm in Oslo",
            ],
        ),
        "refunds": (
            "Refunds, charges and payment problems",
            [
                "I was billed twice",
                "I want my money back",
                "My credit card keeps getting declined",
                "What is this 45 dollar fee on my statement?",
                "When will the refund arrive?",
                "Can I be reimbursed for the hotel?",
                "You overcharged me",
                "I need a receipt for what I paid",
            ],
        ),
        "loyalty": (
            "The frequent flyer programme: miles, status and rewards",
            [
                "How many miles do I have?",
                "What do I need to reach gold tier?",
                "Do my points expire?",
                "I'd like to join your membership club",
                "Does silver status get me into the lounge?",
                "Can I give my points to my son?",
                "What perks do regular customers get?",
                "I forgot my frequent flyer number",
            ],
        ),
    },
}

# Whoever is speaking should go on speaking.
FOLLOW_UPS = [
    "thanks, and what else?",
    "Could you say that more briefly?",
    "Why is that?",
    "Hmm, I'm not sure I follow",
    "Great, carry on",
    "Yes, do that",
    "Is there another option?",
    "That didn't help",
    "Okay. What happens next?",
    "Perfect, thank you so much",
    "Can you give an example?",
    "No, the other one",
]
