"""Decoding speed with and without drafts, on prompts that suit them and on one that does not."""

import argparse
import inspect
import textwrap
from statistics import median

from anvil_mlx import load, stream_generate
from anvil_mlx.native.calibration.key_profiles import sample_text

CODE = inspect.getsource(textwrap.TextWrapper._handle_long_word)
PROMPTS = {
    "copying": f"Repeat this text exactly, word for word:\n\n{sample_text()}",
    "code editing": f"```python\n{CODE}```\nRename `cur_len` to `used`. Give the whole function.",
    "fresh prose": "Write a long, original story about a woman who repairs clocks on an island.",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", nargs="+", default=["auto"])
    parser.add_argument("--weights", default="q8")
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    models = {
        draft: load(args.model, weights=args.weights, draft=draft) for draft in ["off", *args.draft]
    }

    print("| prompt | draft | tok/s | without | ratio | from drafts |\n|---|---|---|---|---|---|")
    for name, text in PROMPTS.items():
        speeds, shares = {draft: [] for draft in models}, {}
        for _ in range(args.repeats):
            for draft, (model, tokenizer) in models.items():
                messages = [{"role": "user", "content": text}]
                prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
                parts = list(stream_generate(model, tokenizer, prompt, args.tokens))
                speeds[draft].append(parts[-1].generation_tps)
                shares[draft] = sum(part.from_draft for part in parts) / len(parts)
        for draft in args.draft:
            ratio = median(a / b for a, b in zip(speeds[draft], speeds["off"], strict=True))
            ours, plain = median(speeds[draft]), median(speeds["off"])
            print(
                f"| {name} | {draft} | {ours:.1f} | {plain:.1f} "
                f"| {ratio:.2f}× | {shares[draft]:.0%} |"
            )


if __name__ == "__main__":
    main()
