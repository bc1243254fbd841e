// Prints what libllama makes of many texts, or of given tokens. llama.cpp's programs take only one text.
//   llama-probe MODEL tokenize ADD_SPECIAL < texts, each ended by a zero byte > a line of tokens for each
//   llama-probe MODEL logits [ADAPTER]     < tokens                           > float32 [tokens, vocabulary]

#include <llama.h>

#include <cstdio>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

static int tokenize(const llama_vocab* vocab, bool add_special) {
  for (std::string text; std::getline(std::cin, text, '\0');) {
    std::vector<llama_token> tokens(4 * text.size() + 8);
    const int count =
        llama_tokenize(vocab, text.data(), text.size(), tokens.data(), tokens.size(), add_special, true);
    if (count < 0) return 1;
    for (int i = 0; i < count; ++i) std::printf("%d ", tokens[i]);
    std::printf("\n");
  }
  return 0;
}

static int logits(llama_model* model, const char* adapter_path) {
  const std::vector<llama_token> tokens{std::istream_iterator<llama_token>(std::cin), {}};
  llama_context_params params = llama_context_default_params();
  params.n_ctx = params.n_batch = params.n_ubatch = tokens.size() + 256;
  params.n_threads = params.n_threads_batch = 1;
  // These two would round to float16, and hide small faults.
  params.type_k = params.type_v = GGML_TYPE_F32;
  params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, params);
  if (!context) return 1;
  if (adapter_path) {
    llama_adapter_lora* adapter = llama_adapter_lora_init(model, adapter_path);
    float scale = 1;
    if (!adapter || llama_set_adapters_lora(context, &adapter, 1, &scale)) return 1;
  }
  llama_batch batch = llama_batch_init(tokens.size(), 0, 1);
  for (llama_token token : tokens) {
    const int i = batch.n_tokens++;
    batch.token[i] = token;
    batch.pos[i] = i;
    batch.n_seq_id[i] = 1;
    batch.seq_id[i][0] = 0;
    batch.logits[i] = true;
  }
  if (llama_decode(context, batch)) return 1;
  const int width = llama_vocab_n_tokens(llama_model_get_vocab(model));
  for (int i = 0; i < batch.n_tokens; ++i) {
    std::fwrite(llama_get_logits_ith(context, i), sizeof(float), width, stdout);
  }
  return 0;
}

int main(int, char** arguments) {
  llama_backend_init();
  llama_model_params params = llama_model_default_params();
  params.vocab_only = std::string(arguments[2]) == "tokenize";
  params.n_gpu_layers = 0;
  llama_model* model = llama_model_load_from_file(arguments[1], params);
  if (!model) return 1;
  if (params.vocab_only) return tokenize(llama_model_get_vocab(model), arguments[3][0] == '1');
  return logits(model, arguments[3]);
}
