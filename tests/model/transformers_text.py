"""A script that prints transformers' token ids for a text file and for some chats: FOLDER FILE CHATS."""

import json
import sys
from datetime import datetime
from pathlib import Path

from transformers import AutoTokenizer

if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
    chats = [[{"role": role, "content": content} for role, content in chat] for chat in json.loads(sys.argv[3])]
    ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    text = tokenizer(Path(sys.argv[2]).read_text()).input_ids
    print(json.dumps({"chats": ids, "text": text, "now": datetime.now().isoformat()}))
