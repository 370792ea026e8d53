"""Chat templates with the habits of real families, in the tiny tokenizer's control tokens."""

# As Qwen3.5: XML calls, reasoning that the prompt opens and later turns drop, one system message.
XML = """\
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Call with <tool_call><function=f><parameter=x>1</parameter></function></tool_call><|im_end|>
{% endif %}
{%- for m in messages %}
{%- if m.role == 'system' and not loop.first %}{{ raise_exception('System must come first.') }}{% endif -%}
<|im_start|>{{ m.role }}
{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call><function={{ call.function.name }}>
{%- for key, value in call.function.arguments | items %}<parameter={{ key }}>{{ value }}</parameter>{% endfor -%}
</function></tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
<think>{{ '\\n\\n</think>\\n\\n' if enable_thinking is false else '\\n' }}{% endif %}"""

# As Qwen3: JSON calls, and an earlier answer's reasoning is found in its content and dropped.
JSON_CALLS = """\
{%- if tools %}<|im_start|>system
{{ tools | tojson }} <tool_call>{"name": "f", "arguments": {}}</tool_call><|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>
{%- elif m.role == 'assistant' %}{{ m.content.split('</think>')[-1].lstrip() }}
{%- else %}{{ m.content }}{% endif %}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor -%}
<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

# As Gemma 4, as far as its tool calls go.
GEMMA_CALLS = """\
{%- if tools %}Call with <|tool_call>call:f{}<tool_call|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
