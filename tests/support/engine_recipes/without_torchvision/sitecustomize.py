"""vLLM's LLaVA imports Pixtral's image processor, which needs torchvision. This loads its PIL twin."""

import sys
from importlib.util import spec_from_file_location


class _Importer:
    def find_spec(self, name, path=None, target=None):
        if name == "transformers.models.pixtral.image_processing_pixtral":
            return spec_from_file_location(name, f"{path[0]}/image_processing_pil_pixtral.py")
        return None


sys.meta_path.insert(0, _Importer())
