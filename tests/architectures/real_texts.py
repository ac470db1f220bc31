"""Varied texts for checking real checkpoints."""

_ESSAY = (
    "The harbour town grew up around a single stone pier. Fishing paid for the church, the "
    "railway paid for the hotels, and when both declined the council turned the net lofts into "
    "studios. Today most visitors arrive by bus, eat chips on the sea wall and leave before dark. "
)

TEXTS = [
    "",
    "a",
    "hi",
    "???",
    "how long do you boil an egg",
    "best way to remove red wine from a wool carpet",
    "Why is the sky blue during the day but red at sunset?",
    "Put the egg in boiling water for six minutes if you like the yolk soft, or ten for hard.",
    "The central bank held its rate at 4.25%, citing stubborn inflation in services.",
    "I loved every minute of this film, and the ending made me cry.",
    "A dull, overlong mess that wastes a fine cast.",
    "It was fine, I suppose, though I would not go again.",
    "WARNING: DO NOT OPERATE THIS MACHINE WITHOUT THE GUARD IN PLACE",
    "Take one 20 mg tablet twice daily with food; stop if a rash appears.",
    "The tenant shall return the premises in good repair, fair wear and tear excepted.",
    "Mitochondria make ATP by pumping protons across their inner membrane.",
    "lol that ref is blind \U0001f602\U0001f602 #matchday @sam",
    "Order 88213-B shipped on 2024-03-07 to 14 Quay Street, weight 2.35 kg.",
    "  spaces,\ttabs\r\nand line breaks \n",
    "Où est la bibliothèque ? Elle se trouve près de l'hôtel de ville.",
    "Die Straßenbahn fährt wegen Bauarbeiten heute nicht über die Brücke.",
    "El niño pequeño comió piña en la montaña.",
    "Tôi muốn đặt một bàn cho hai người vào tối mai.",
    "Cafe\u0301 with a combining accent, a \ufb01ne ligature and a no\u00a0break space",
    "Поезд прибывает на вокзал через десять минут.",
    "今天下午可能会下雨。出门记得带伞。",
    "駅の近くに新しいパン屋ができました。",
    "주말에 친구와 함께 산에 갔습니다.",
    "ذهب الطالب إلى المكتبة ليقرأ",
    "मुझे सुबह चाय पीना पसंद है",
    "def mean(xs):\n    return sum(xs) / len(xs) if xs else float('nan')\n",
    "SELECT city, COUNT(*) FROM orders WHERE total > 100 GROUP BY city ORDER BY 2 DESC;",
    '{"user": {"id": 42, "roles": ["admin", "editor"]}, "active": true}',
    "A text may spell out [SEP], [PAD], <pad> or </s> in the middle.",
    _ESSAY,
    _ESSAY * 3,
    "Our guide book says this. " + _ESSAY * 16,
]
