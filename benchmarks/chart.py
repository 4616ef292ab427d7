"""The chart of `runs.py`."""


def chart(results):
    """Each row's three times are shares of Trainer's without privacy. None: Opacus fails."""
    ways = {"truetune, private": "#1f6fb2", "Trainer, not private": "#8a8a8a", "Opacus": "#d9822b"}
    parts, left, unit = [], 190, 130
    for place, (way, colour) in enumerate(ways.items()):
        parts.append(
            f'<rect x="{left + 160 * place}" y="32" width="10" height="10" fill="{colour}"/>'
        )
        parts.append(f'<text x="{left + 160 * place + 15}" y="41">{way}</text>')
    for row, (name, shares) in enumerate(results.items()):
        top = 56 + 46 * row
        parts.append(f'<text x="{left - 8}" y="{top + 23}" text-anchor="end">{name}</text>')
        for place, (share, colour) in enumerate(zip(shares, ways.values(), strict=True)):
            y, width = top + 13 * place, round(unit * min(share or 0, 3.6))
            label = f"{share:.2f}" if share else "Opacus fails"
            parts.append(f'<rect x="{left}" y="{y}" width="{width}" height="11" fill="{colour}"/>')
            parts.append(f'<text x="{left + width + 4}" y="{y + 10}">{label}</text>')
    font = 'font-family="sans-serif" font-size="12"'
    size = f'width="700" height="{60 + 46 * len(results)}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>',
            f'<rect {size} fill="white"/>',
            f'<text x="{left}" y="18" font-weight="bold">Time for an epoch; less is better</text>',
            *parts,
            "</svg>\n",
        ]
    )
